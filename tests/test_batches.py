import errno
import multiprocessing
import os
import signal
import threading
from dataclasses import replace
from itertools import count

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

from ccs_diffusion import Concept, Prompt, redraw, run_batch
from ccs_diffusion.batches.folder import records
from tests import tiny

PROMPTS = [
    Prompt(f"../{i} dog", None, {"guidance_scale": 1.0 + i % 2}, {"image": "007", "case": str(i)}) for i in range(14)
]
SETTINGS = {"num_inference_steps": 2, "negative_prompt": "blur"}
FILE_CALLS = {"open", "BufferedWriter.write", "TextIOWrapper.write", "fsync", "replace"}


def job_of(pipe, file):
    options = {
        "edits": Concept.load(file).remove(gate=False),
        "generation": SETTINGS,
        "batch_size": 3,
        "progress": False,
    }
    return lambda out, prompts=PROMPTS, pipe=pipe, **more: run_batch(pipe, prompts, out, **options | more)


@pytest.fixture(scope="module")
def concept_file(sd, tmp_path_factory):
    sd[1].save(file := tmp_path_factory.mktemp("concept") / "dog.safetensors")
    return file


@pytest.fixture(scope="module")
def job(sd, concept_file):
    return job_of(sd[0], concept_file)


@pytest.fixture(scope="module")
def undisturbed(job, tmp_path_factory):
    job(out := tmp_path_factory.mktemp("undisturbed"))
    return out


def assert_close(first, second):
    assert np.abs(np.asarray(first, dtype=int) - np.asarray(second)).max() <= 1


def assert_same(out, undisturbed):
    assert sorted(p.name for p in (out / "images").iterdir()) == sorted(
        p.name for p in (undisturbed / "images").iterdir()
    )
    for mine, theirs in zip(records(out), records(undisturbed), strict=True):
        assert mine["edits"][0].pop("score") == pytest.approx(theirs["edits"][0].pop("score"), abs=0.01)
        assert mine == theirs
        assert_close(*(Image.open(x / "images" / mine["file_name"]) for x in (out, undisturbed)))


def test_imagefolder_reads_it_and_a_record_redraws_its_picture(sd, undisturbed, tmp_path):
    data = datasets.load_dataset("imagefolder", data_dir=str(undisturbed / "images"), cache_dir=str(tmp_path))["train"]
    assert [(row["prompt"], row["seed"], row["image_input"]) for row in data] == [
        (p.text, i, "007") for i, p in enumerate(PROMPTS)
    ]
    assert_close(redraw(sd[0], list(records(undisturbed))[5]), data[5]["image"])
    assert data[5]["image"] != data[7]["image"]


def run_until_file_call(number, concept_file, out):
    job, calls = job_of(tiny.build("sd"), concept_file), count(1)

    def watch(_, event, function):
        if event == "c_call" and function.__qualname__ in FILE_CALLS and next(calls) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    threading.setprofile_all_threads(watch)
    job(out)


def test_killed_at_twenty_moments(job, concept_file, undisturbed, tmp_path):
    processes, left = multiprocessing.get_context("forkserver"), set()  # a fork of this threaded process may deadlock
    processes.set_forkserver_preload([__name__])
    for moment in range(1, 100, 5):  # a picture takes six calls, so the moments fall on each of them in turn
        out = tmp_path / str(moment)
        for number in (moment, 1 + moment // 5):  # and again, while it resumes
            child = processes.Process(target=run_until_file_call, args=(number, concept_file, out), daemon=True)
            child.start()
            child.join(120)
            assert child.exitcode == -signal.SIGKILL
            for path in out.glob("images/*.png"):
                Image.open(path).load()
        left.add(job(out).drawn)
        assert_same(out, undisturbed)
    assert len(left) >= 4


def test_a_full_disk_a_torn_record_and_lost_pictures(job, undisturbed, tmp_path, monkeypatch):
    room = iter(range(8))

    def fsync(_):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("os.fsync", fsync)
        job(tmp_path)
    journal = tmp_path / "images" / "metadata.jsonl"
    journal.write_bytes(journal.read_bytes() + journal.read_bytes()[:-40])
    (tmp_path / "images" / "000000.png").unlink()
    (damaged := tmp_path / "images" / "000002.png").write_bytes(damaged.read_bytes()[:-30])
    assert job(tmp_path).drawn == len(PROMPTS) - 5
    assert_same(tmp_path, undisturbed)
    assert job(tmp_path).drawn == 0


def test_processes_share_the_work_and_their_number_may_change(job, undisturbed, tmp_path, monkeypatch):
    drawn = []
    for rank, processes in ((2, 3), (1, 2), (0, 2)):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(processes))
        drawn.append(job(tmp_path).drawn)
    assert drawn == [4, 5, 5]
    assert_same(tmp_path, undisturbed)


def test_anything_else_in_the_same_folder_is_refused(sd, job, undisturbed, tmp_path):
    before, concept = (undisturbed / "images" / "metadata.jsonl").read_bytes(), sd[1]
    for change, cause in (
        ({"generation": {"num_inference_steps": 3}}, "settings"),
        ({"edits": []}, "edits"),
        ({"edits": concept.remove(0.5, gate=False)}, "edits"),
        ({"edits": tiny.fit(sd[0], seed=1).remove(gate=False)}, "edits"),
        ({"seed": 1}, "prompts or seeds"),
        ({"prompts": [replace(PROMPTS[0], text="x"), *PROMPTS[1:]]}, "prompts or seeds"),
        ({"pipe": tiny.build("sd", seed=1)}, "model weights"),
    ):
        with pytest.raises(FileExistsError, match=f"other {cause}"):
            job(undisturbed, **change)
    assert (undisturbed / "images" / "metadata.jsonl").read_bytes() == before
    assert job(undisturbed, batch_size=5, edits=concept.remove(1, gate=False)).drawn == 0

    (tmp_path / "images").mkdir()
    (tmp_path / "images" / "000000.png").write_text("someone's own")
    with pytest.raises(FileExistsError, match=r"no readable batch\.json"):
        job(tmp_path)
    (tmp_path / "images" / "000000.png").rename(tmp_path / "batch.json")
    with pytest.raises(FileExistsError):
        job(tmp_path)


def test_a_command_that_failed_at_once_can_be_mended(job, tmp_path):
    with pytest.raises(ValueError, match="divisible"):
        job(tmp_path, generation={"height": 15, "width": 15})
    assert job(tmp_path).done == len(PROMPTS)


def test_running_out_of_memory_lowers_the_batch_size(sd, job, undisturbed, tmp_path):
    def limit(rows):
        def hook(_, args):
            if len(args[0]) > rows:
                raise torch.OutOfMemoryError("CUDA out of memory.")

        return sd[0].unet.conv_in.register_forward_pre_hook(hook)

    with limit(0), pytest.warns(UserWarning), pytest.raises(MemoryError, match="One picture"):
        job(tmp_path)
    with limit(4), pytest.warns(UserWarning, match="out of memory"):
        job(tmp_path, batch_size=8)
    assert_same(tmp_path, undisturbed)


def test_the_record_says_when_the_safety_checker_fired(tmp_path):
    pipe = tiny.build("sd")
    pipe.run_safety_checker = lambda image, *_: (image, [False, True])
    run_batch(pipe, ["a", "b"], tmp_path, generation=SETTINGS, progress=False)
    assert [record["blocked"] for record in records(tmp_path)] == [False, True]
