from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))
EFFECTS = {  # the tests' only run of a language model with real weights
    "5_language_model": """
before, after = result.unedited.figures, result.edited.figures
assert after["rate"].value < before["rate"].value / 2, result
assert after["rise"].value < 0.02, result
"""
}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_shows_its_results(path, tmp_path):
    book = nbformat.read(path, as_version=4)
    book.cells.append(nbformat.v4.new_code_cell(EFFECTS.get(path.stem, "")))
    NotebookClient(book, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in book.cells for output in cell.get("outputs", ())]
    assert {"text/html", "image/png"} <= {kind for output in outputs for kind in output.get("data", ())}
