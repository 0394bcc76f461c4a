from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.util import run_sync

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))
EFFECTS = {  # the tests' only run of a language model with real weights
    "5_language_model": """
before, after = result.unedited.figures, result.edited.figures
assert after["rate"].value < before["rate"].value / 2, result
assert after["rise"].value < 0.02, result
"""
}


@pytest.fixture(scope="module")
def kernel():
    """One for all, as a new one spends ten seconds on imports."""
    yield (manager := AsyncKernelManager())
    run_sync(manager.shutdown_kernel)(now=True)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_shows_its_results(path, kernel, tmp_path):
    book = nbformat.read(path, as_version=4)
    first, last = f"%reset -f\n%cd -q {tmp_path}", EFFECTS.get(path.stem, "")
    book.cells = [nbformat.v4.new_code_cell(first), *book.cells, nbformat.v4.new_code_cell(last)]
    (client := NotebookClient(book, km=kernel, timeout=300)).execute()
    client.kc.stop_channels()
    outputs = [output for cell in book.cells for output in cell.get("outputs", ())]
    assert {"text/html", "image/png"} <= {kind for output in outputs for kind in output.get("data", ())}
