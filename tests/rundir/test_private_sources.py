"""A copy is no more open than its source, as real users find it."""

import shutil

import pytest
from support.chats import conversations, write_records, write_tokenizer
from support.colleagues import GROUP
from support.logits import without_a_model
from support.texts import write_jsonl

pytestmark = pytest.mark.slow


def contents(user, *roots):
    """The files that the user can read, and that hold anything."""
    return [path for path in user.readable(*roots) if path.stat().st_size]


@pytest.mark.parametrize("closed", ["directory", "file"])
def test_copies_and_token_files_of_a_private_corpus_are_private(centre, closed):
    owner, corpus, made = centre.owner, centre.scratch / "private/corpus", centre.scratch / "made"
    write_jsonl(corpus / "a.jsonl", ["text"])
    (corpus / "b.jsonl").write_text('{"text": "more"}\n{"text": broken\n')
    for path in (corpus.parent, *corpus.parent.rglob("*")):
        shutil.chown(path, owner.uid, owner.uid)
    owner.shell(f"chmod go= {corpus.parent if closed == 'directory' else corpus / '*'}; mkdir {made}")
    owner.staffel("stage", corpus, made)
    owner.staffel("tokenize", corpus / "a.jsonl", "--tokenizer=bytes", "--output", made / "whole")
    owner.staffel("tokenize", corpus, "--tokenizer=bytes", "--output", made / "unfinished", status=2)
    assert contents(owner, made / ".unfinished.partial")
    assert contents(centre.colleague, made) == []


def test_a_copy_of_a_projects_file_is_for_that_project_alone(centre):
    (other := centre.scratch / "other-project").mkdir()
    shutil.chown(other, 0, centre.other_group)
    other.chmod(0o2775)
    (by_acl := centre.scratch / "by-acl").mkdir()
    centre.give_default_acl(by_acl, centre.other_group)
    centre.owner.shell(f"echo text > {(source := centre.project / 'a')}")
    for target in (other, by_acl, centre.scratch / "plain"):
        centre.owner.staffel("stage", source, target)
        assert contents(centre.stranger, target) == []
    assert (centre.scratch / "plain/a").stat().st_gid == GROUP
    assert centre.colleague.readable(centre.scratch / "plain/a")


def test_staging_again_closes_a_copy_whose_source_has_become_private(centre):
    centre.owner.shell(f"mkdir {(source := centre.scratch / 'source')}; echo text > {source}/a")
    centre.owner.staffel("stage", source, target := centre.scratch / "target")
    source.chmod(0o700)
    centre.owner.staffel("stage", source, target)
    assert centre.stranger.readable(target / "a") == []


def test_the_examples_of_a_run_and_of_its_archive_are_as_private_as_the_chats(centre):
    owner, run, archive = centre.owner, centre.scratch / "run", centre.scratch / "archive"
    write_records(chats := centre.scratch / "chats.jsonl", [{"messages": it} for it in conversations(40)])
    shutil.chown(chats, owner.uid)
    chats.chmod(0o600)
    data = (f"data.sets=[{chats}]", f"data.tokenizer={write_tokenizer(centre.scratch / 'tokenizer')}")
    sizes = ("model.vocab=1024", "model.seq=512", "job.setup=exit 1")
    owner.staffel("submit", centre.spec, *data, *sizes, f"run_dir={run}", f"checkpoint.archive={archive}", status=1)
    owner.staffel("sync", run)
    assert len(contents(owner, run / "data", archive / "small/data")) == 6
    assert contents(centre.stranger, run / "data", archive / "small/data") == []


def test_all_that_is_made_from_a_private_run_is_private(centre, hand_over, lab):
    owner, run, made = centre.owner, hand_over(centre.owner, centre.scratch / "run"), centre.scratch / "made"
    owner.shell(f"chmod 700 {run}; mkdir {made}")
    owner.staffel("export", run, made / "model", "--no-tokenizer")
    owner.staffel("report", run, "--output", made / "report.html")
    untrained = (f"data.root={centre.spec.parent}", "job.setup=exit 1")
    owner.staffel(
        "submit", run, "train.steps=11", "--accept-changes", f"checkpoint.archive={made}/archive", *untrained, status=1
    )
    owner.staffel("sync", run, "--tensorboard", made / "boards")
    assert list(made.glob("archive/*/checkpoints/step_*")) and list(made.glob("boards/*/events*"))
    assert contents(centre.stranger, made) == []

    owner.staffel("submit", run, "--branch=branch", "train.steps=12", *untrained, status=1)
    assert contents(centre.stranger, centre.scratch / "branch") == []
    spec = shutil.copy(without_a_model(lab), centre.scratch)
    for name, origin in (("child", run), ("imported", made / "model")):
        owner.staffel("submit", spec, f"init_from={origin}", f"run_dir={centre.scratch / name}", *untrained, status=1)
        assert contents(centre.stranger, centre.scratch / name / "origin") == []
