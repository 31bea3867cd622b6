import pytest


@pytest.fixture(scope="module", autouse=True)
def _no_hub(tmp_path_factory):
    """No test here may reach the real Hub, or touch the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hugging-face")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield
