import pytest
import safetensors
import safetensors.torch
import torch

from ccs_diffusion import Concept
from tests import tiny


@pytest.fixture
def path(sd, tmp_path):
    sd[1].save(tmp_path / "dog.safetensors")
    return tmp_path / "dog.safetensors"


def rewrite(path, **changes):
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    path.write_bytes(safetensors.torch.save(safetensors.torch.load(path.read_bytes()), metadata | changes))


def test_a_reloaded_concept_is_the_same_and_its_bases_are_float16(sd, path):
    (pipe, concept), loaded = sd, Concept.load(path)
    assert (loaded.checks, loaded.settings, loaded.summary()) == (concept.checks, concept.settings, concept.summary())
    first, second = (tiny.call(pipe, edits=[c.remove(gate=False)]) for c in (concept, loaded))
    assert torch.equal(first.images, second.images)
    assert first.gates == second.gates
    bases = [x for x in safetensors.torch.load_file(path).values() if x.ndim == 2 and len(x) in (16, 32)]
    assert {x.dtype for x in bases} == {torch.float16}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p: p.write_bytes(p.read_bytes()[:-9]), "damaged"),
        (lambda p: p.write_bytes(p.read_bytes()[:-9] + b"123456789"), "damaged"),
        (lambda p: p.write_bytes(p.read_bytes().replace(b"object", b"objecx")), "damaged"),
        (lambda p: p.write_bytes(b""), "damaged"),
        (lambda p: torch.save({}, p), "damaged"),
        (lambda p: safetensors.torch.save_file({"w": torch.ones(1)}, p), "not a concept file"),
        (lambda p: rewrite(p, format_version="99"), "newer"),
        (lambda p: p.unlink(), "no concept file"),
    ],
)
def test_bad_files_are_refused_by_name(path, spoil, message):
    spoil(path)
    with pytest.raises((ValueError, FileNotFoundError), match=message) as error:
        Concept.load(path)
    assert str(path) in str(error.value)


def test_a_file_for_another_architecture_is_refused_by_name(path):
    with pytest.raises(ValueError, match=r"dog\.safetensors"):
        tiny.call(tiny.build("pixart-sigma"), edits=[Concept.load(path).remove()])


def test_a_failed_write_keeps_the_old_file(sd, path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        tiny.fit(sd[0], seed=1).save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_many_concepts_share_a_file(sd, path):
    Concept.save_all([sd[1], tiny.fit(sd[0], "cat", seed=1)], path)
    assert [concept.name for concept in Concept.load_all(path)] == ["dog", "cat"]
    assert Concept.load(path, "cat").settings["seed"] == 1
    with pytest.raises(ValueError, match="holds 'dog', 'cat'"):
        Concept.load(path)
