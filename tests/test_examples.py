import gzip
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from examples import digits

ROOT = Path(__file__).parents[1]
OPTIMISED = ("spatial_transformer.py", "registration.py")
AS_FOR_USERS, HASTY = {"XLA_FLAGS": ""}, {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}


def start(script, *arguments):
    command = [sys.executable, ROOT / "examples" / script, *arguments]
    return subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ
        | {"JAX_PLATFORMS": "cpu"}
        | (AS_FOR_USERS if script in OPTIMISED else HASTY),
    )


def finish(process):
    try:
        output, _ = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


@pytest.mark.parametrize(
    ("script", "pattern"),
    [
        ("custom_layer.py", r"step 30: loss 0\."),
        (
            "comprehension.py",
            r"integers have no gradient.*Gradients:.*first NaN from div",
        ),
        ("precision.py", r"is strict.*dead relu.*float32 to float64.*moved by 0\.0\n"),
        ("fixed_point.py", r": pass.*: pass.*Agrees with unrolling: True"),
        ("l2_rule.py", r": pass.*: pass"),
        ("scipy_rule.py", r": pass.*diagonal: (\[.*\])\nSciPy's: +\1"),
    ],
)
def test_scripts(script, pattern):
    assert re.search(pattern, finish(start(script)), re.DOTALL)


@pytest.mark.slow
def test_the_transformer_learns_and_draws(tmp_path):
    output = finish(
        start("spatial_transformer.py", "--steps", "200", "--out", tmp_path)
    )
    assert float(re.search(r"with the transformer: ([\d.]+)%", output)[1]) < 65
    assert sorted(os.listdir(tmp_path)) == ["learning_curve.png", "rectified.png"]


@pytest.mark.slow
def test_registration_is_accurate_and_does_not_fold(tmp_path):
    output = finish(start("registration.py", "--out", tmp_path))
    errors = list(map(float, re.findall(r"median error (\S+)", output)))
    assert errors[0] > 5
    assert errors[-1] < 0.1
    assert float(re.search(r"determinant: (\S+)", output)[1]) > 0
    assert float(re.search(r"([\d.]+)% after", output)[1]) > 95
    assert os.listdir(tmp_path) == ["registration.png"]


@pytest.mark.slow
def test_two_processes_give_the_single_device_result():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    processes = [
        start("sharded_training.py", "--coordinator", address, "--process", n)
        for n in "01"
    ]
    for output in map(finish, processes):
        one, four = map(
            float,
            re.search(
                r"one device: loss (\S+).*4 devices: loss (\S+)", output, re.DOTALL
            ).groups(),
        )
        assert four == pytest.approx(one, rel=1e-2)


@pytest.fixture
def folder(tmp_path):
    header = bytes([0, 0, 8, 3]) + np.array([20, 28, 28], ">u4").tobytes()
    images = gzip.compress(header + bytes([255]) * (20 * 784))
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(images)
    labels = bytes([0, 0, 8, 1, 0, 0, 0, 20, *range(10), *range(10)])
    (tmp_path / "train-labels.idx1-ubyte").write_bytes(labels)
    return tmp_path


def test_idx_files_gzipped_or_not(folder):
    train, test = digits.load(folder)
    assert (train.images.shape, train.images.min(), test.labels.tolist()) == (
        (18, 28, 28, 1),
        1,
        [0, 1],
    )


@pytest.mark.parametrize("home", ["MNIST/raw", "{stem}"], ids=["torchvision", "Kaggle"])
def test_idx_files_in_subfolders(folder, home, capsys):
    for path in list(folder.iterdir()):
        target = folder / "data" / home.format(stem=path.name) / path.name
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
    assert len(digits.load(folder)[0].labels) == 18
    assert not capsys.readouterr().out


def test_two_data_sets_in_one_folder_are_not_mixed(folder):
    files = list(folder.iterdir())
    for name in ("MNIST", "FashionMNIST"):
        (folder / "data" / name).mkdir(parents=True)
        for path in files:
            shutil.copy(path, folder / "data" / name)
    with pytest.raises(digits.DataError, match=r"several places: .*Fashion"):
        digits.load(folder / "data")


def test_falling_back_to_the_bundled_digits_is_announced(folder, capsys):
    for path in list(folder.iterdir()):
        path.rename(folder / path.name.replace("train", "t10k"))
    assert [len(part.labels) for part in digits.load(folder)] == [5000, 20]
    assert "has no training files, so the 5,000 digits" in capsys.readouterr().out


@pytest.mark.parametrize(
    "name", ["train-images-idx3-ubyte.gz", "train-labels.idx1-ubyte"]
)
@pytest.mark.parametrize("keep", [None, 0, 6, -5])
def test_a_missing_or_cut_file_is_named(folder, name, keep):
    path = folder / name
    path.unlink() if keep is None else path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(digits.DataError, match=name[:12]):
        digits.load(folder)
