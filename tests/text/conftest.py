import pytest


@pytest.fixture(scope="session")
def chatty(tmp_path_factory):
    from tests.text.chatty import save_chatty

    return save_chatty(tmp_path_factory.mktemp("chatty"))
