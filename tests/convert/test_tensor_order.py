from staffel.convert.hugging_face.hf_tensors import pieces
from staffel.models.families.registry import architecture_of
from staffel.spec.findings import Findings
from staffel.spec.loading.load import load_site


def test_each_bias_follows_its_matrix_so_that_exports_keep_their_bytes():
    spec = load_site("local", ["model.qkv_bias=true"], Findings(dry_run=True))
    names = [piece.name for piece in pieces(architecture_of(spec))]
    biases = [index for index, name in enumerate(names) if name.endswith(".bias")]
    assert biases and all(names[index - 1] == names[index].replace(".bias", ".weight") for index in biases)
