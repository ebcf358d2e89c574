import pytest

from guild import Guild
from guild.cli import output
from guild.cli.reports import layout
from tests.admin import shop


@pytest.fixture
def outage(tmp_path):
    """An order that names this file cannot be charged until it is removed."""
    file = tmp_path / "outage"
    file.touch()
    return file


@pytest.fixture
def printed(capsys):
    def printed(report):
        capsys.readouterr()
        layout.show(report)
        return capsys.readouterr().out

    yield printed
    output.console.cache_clear()


@pytest.fixture
async def guild(url):
    async with Guild.run(shop.spec(), url) as running:
        yield running
