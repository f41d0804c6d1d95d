"""Behaviour that needs a new process: imports, compilation and bounds checking."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from textwrap import dedent

import pytest

import mixnms
from mixnms.__main__ import EXTRAS
from mixnms._pyinstaller import get_hook_dirs

ROOT = Path(__file__).parents[2]


def run_python(code, directory=ROOT, **variables):
    return run_program([sys.executable, "-c", dedent(code)], directory, **variables)


def run_program(command, directory, **variables):
    process = subprocess.run(
        command,
        cwd=directory,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.split()


@pytest.mark.parametrize("before", ["numpy", pytest.param("torch", marks=pytest.mark.slow)])
def test_import_loads_nothing_heavy(before):
    loaded = run_python(f"""
        import sys, {before}
        before = set(sys.modules)
        import mixnms
        print(*set(sys.modules) - before)
    """)
    assert "mixnms.api" in loaded
    optional = [f"mixnms.{name}" for name in ("cli", "evaluation", "export", "integrations")]
    assert all(map(find_spec, optional))
    assert not {
        *EXTRAS,
        *optional,
        "numba",
        "torch",
        "torchvision",
        "triton",
        "scipy",
        "sympy",
    } & set(loaded)
    assert "torch._dynamo" not in loaded


def test_arrays_need_no_torch():
    assert (
        run_python("""
        import sys
        sys.modules["torch"] = None  # makes importing it an error
        import numpy as np, mixnms

        boxes = np.array([[0, 0, 9, 9], [0, 0, 9, 8], [np.nan, 0, 1, 1]], np.float32)
        scores, options = np.array([0.9, 0.8, 0.7], np.float32), {"on_invalid": "drop"}
        mixnms.warm_up()
        for result in (
            mixnms.merge(boxes, scores, score_threshold={0: 0.1}, class_groups=[[0, 1]], **options),
            mixnms.merge(boxes, scores, tiles=np.array([[0, 0, 20, 20]] * 3), **options),
            mixnms.merge_batch([boxes] * 2, [scores] * 2, **options)[1],
            mixnms.merge_dense(boxes[None], scores[None, :, None], **options)[0],
            mixnms.fuse([boxes] * 2, [scores] * 2, **options),
            mixnms.nms(boxes, scores, 0.5, **options),
            mixnms.reduce_mixture(scores[:2], boxes[:2], np.stack([np.eye(4)] * 2), 1).weights,
        ):
            print(len(result))
    """)
        == ["1"] * 7
    )


@pytest.mark.slow
def test_torch_may_be_imported_after_mixnms():
    assert run_python("""
        import mixnms, torch

        merge = torch.compile(mixnms.merge, fullgraph=True, backend="eager")
        result = merge(torch.tensor([[0.0, 0, 9, 9], [0, 0, 9, 8]]), torch.tensor([0.8, 0.9]))
        print(result.keep.item())
    """) == ["1"]


def test_every_public_name_exists():
    assert all(callable(getattr(mixnms, name)) for name in mixnms.__all__)
    assert not hasattr(mixnms, "merge_all")


@pytest.mark.slow
def test_nothing_is_loaded_or_compiled_after_warm_up():
    before, after = run_python("""
        import numba.core.event, mixnms
        from tests.support.boxes import MERGERS, make_clusters

        with numba.core.event.install_recorder("numba:compiler_lock") as events:
            mixnms.warm_up(dense=True, tiles=True, fuse=True, nms=True)
            print(len(events.buffer))
            for merge in MERGERS.values():
                merge(*make_clusters(0), alternatives=False, max_detections=5)
            mixnms.batched_nms(*make_clusters(0), 0.5)
            print(len(events.buffer))
    """)
    assert int(after) == int(before) > 0


@pytest.mark.slow
def test_a_second_process_compiles_nothing():
    mixnms.warm_up()
    assert run_python("""
        import numba.core.event, mixnms

        with numba.core.event.install_recorder("numba:run_pass") as events:
            mixnms.warm_up()
        print(len(events.buffer))
    """) == ["0"]


# It prints the start of each warning, and the index of the box that is kept.
NMS_PROGRAM = """
    import logging, sys, mixnms, numpy as np
    logging.basicConfig(stream=sys.stdout, format="%(msg).14s")
    print(*mixnms.nms(np.float32([[0, 0, 9, 9], [0, 0, 9, 8]]), np.float32([0.5, 0.9]), 0.5))
"""
COMPILING, CANNOT_WRITE, KEPT = ["mixnms:", "compil"], ["mixnms:", "cannot"], ["1"]


@pytest.mark.slow
def test_a_truncated_cache_file_is_replaced(tmp_path):
    assert run_python(NMS_PROGRAM, NUMBA_CACHE_DIR=tmp_path) == COMPILING + KEPT
    (file,) = tmp_path.rglob("*.nbc")
    file.write_bytes(file.read_bytes()[:100])
    assert run_python(NMS_PROGRAM, NUMBA_CACHE_DIR=tmp_path) == COMPILING + KEPT
    assert run_python(NMS_PROGRAM, NUMBA_CACHE_DIR=tmp_path) == KEPT


@pytest.mark.slow
def test_a_warm_cache_is_used_from_a_read_only_image(tmp_path):
    """Building an image moves the package and changes modification times."""
    no_caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "mixnms", tmp_path / "build/mixnms", ignore=no_caches)
    variables = {"NUMBA_CACHE_DIR": "", "HOME": tmp_path, "XDG_CACHE_HOME": tmp_path}
    assert run_python(NMS_PROGRAM, tmp_path / "build", **variables) == COMPILING + KEPT
    shutil.copytree(tmp_path / "build", tmp_path / "image", copy_function=shutil.copyfile)
    shutil.rmtree(tmp_path / "build")
    # Permissions would not stop the root user, so an audit hook rejects every write.
    read_only = """
    import errno, os, sys
    def reject_writes(event, arguments):
        if event == "os.mkdir" or event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            raise OSError(errno.EROFS, "Read-only file system")
    sys.addaudithook(reject_writes)
    """
    assert run_python(read_only + NMS_PROGRAM, tmp_path / "image", **variables) == KEPT


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file sizes")
def test_a_failed_cache_write_gives_a_warning_and_a_result(tmp_path):
    full_disk = """
    import resource, sys
    sys.dont_write_bytecode = True
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    """
    words = run_python(full_disk + NMS_PROGRAM, NUMBA_CACHE_DIR=tmp_path)
    assert words == COMPILING + CANNOT_WRITE + KEPT
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="uses XDG_CACHE_HOME")
def test_the_user_cache_is_used_if_the_package_is_not_writable(tmp_path):
    no_caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "mixnms", tmp_path / "mixnms", ignore=no_caches)
    (tmp_path / "mixnms/backends/numba/__pycache__").touch()  # a file blocks the root user too
    variables = {"NUMBA_CACHE_DIR": "", "XDG_CACHE_HOME": tmp_path / "cache"}
    assert run_python(NMS_PROGRAM, tmp_path, **variables) == COMPILING + KEPT
    assert run_python(NMS_PROGRAM, tmp_path, **variables) == KEPT


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    "install_trigger",
    [
        "import numba.core.event; numba.core.event.register('numba:run_pass', Trigger())",
        "sys.addaudithook(lambda _, names: names[:1] == ('numba.core',) and started.set())",
    ],
    ids=["compilation", "import"],
)
def test_a_child_works_after_a_fork_during(tmp_path, install_trigger):
    code = f"""
        import gc, os, signal, sys, threading, mixnms, numpy as np

        def run_nms():
            return mixnms.nms(np.float32([[0, 0, 9, 9]]), np.float32([0.5]), 0.5)

        def Trigger():
            methods = dict.fromkeys(["on_start", "on_end"], lambda *_: started.set())
            return type("Trigger", (numba.core.event.Listener,), methods)()

        started = threading.Event()
        {install_trigger}
        threading.Thread(target=run_nms).start()
        assert started.wait(timeout=100)
        if os.fork() == 0:
            signal.alarm(100)
            print(*run_nms(), gc.isenabled(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(code, NUMBA_CACHE_DIR=tmp_path) == ["0", "True"]


@pytest.mark.registry
def test_a_pyinstaller_build_works_and_compiles_once(tmp_path):
    """The program uses arrays only, because freezing Torch would take minutes."""
    tools = tmp_path / "tools"
    install = ["uv", "pip", "install", "--python", sys.executable, "--target", tools, "pyinstaller"]
    run_program([sys.executable, "-m", *install], tmp_path)
    program = NMS_PROGRAM.replace("nms(np", "merge(np").replace(", 0.5))", ").keep[:1])")
    (tmp_path / "program.py").write_text(dedent(program))
    unused = "torch torchvision triton ultralytics sahi supervision matplotlib scipy pandas cv2"
    options = [f"--exclude-module={name}" for name in unused.split()]
    options += [f"--additional-hooks-dir={directory}" for directory in get_hook_dirs()]
    build = [sys.executable, "-m", "PyInstaller", *options, "program.py"]
    search_path = os.pathsep.join(map(str, [ROOT, tools]))
    run_program(build, tmp_path, PYTHONPATH=search_path, PYINSTALLER_CONFIG_DIR=tmp_path)
    variables = {"NUMBA_CACHE_DIR": "", "HOME": tmp_path, "XDG_CACHE_HOME": tmp_path}
    executable = [tmp_path / "dist/program/program"]
    assert run_program(executable, tmp_path, **variables) == COMPILING + KEPT
    assert run_program(executable, tmp_path, **variables) == KEPT


@pytest.mark.slow
def test_disabling_numba_is_explained():
    code = """
        import mixnms
        try:
            mixnms.merge([[0, 0, 9, 9]], [0.5])
        except RuntimeError as error:
            print(error)
        print(len(mixnms.merge([[0, 0, 9, 9]], [0.5], backend="torch")))
    """
    words = run_python(code, NUMBA_DISABLE_JIT=1)
    assert "NUMBA_DISABLE_JIT" in words
    assert words[-1] == "1"


@pytest.mark.slow
def test_kernels_stay_within_their_arrays(tmp_path):
    code = """
        import torch, mixnms
        from tests.support.boxes import MERGERS, make_clusters, convert_format

        sizes = [0, 1, 2, 15, 16, 17, 63, 64, 65, 255, 256, 257, 1024, 1025, 4097, 70_000]
        for size in sizes:
            layouts = [
                make_clusters(size, size, 1, classes=1, extent=1e5),
                make_clusters(size, size, 1, classes=10**6, extent=1e4),
                make_clusters(size, 1, size),
                make_clusters(size, size // 4, 4, extent=30 * size**0.5, sizes=(1, 100)),
            ]
            for boxes, *rest in layouts:
                mixnms.merge(boxes, *rest, iterations=3, max_detections=size // 2)
                mixnms.merge(convert_format(boxes, "cxcywhr"), *rest, box_format="cxcywhr")
                mixnms.batched_nms(boxes, *rest, 0.5)
                corners = (boxes[:, :2] + boxes[:, 2:]) // 200 * 100
                mixnms.merge(boxes, *rest, tiles=torch.cat([corners, corners + 120], 1))
            mixnms.merge_batch(*zip(*layouts), alternatives=False)
            mixnms.fuse(*zip(*layouts))
            MERGERS["merge_dense"](*layouts[-1])
    """
    run_python(code, NUMBA_BOUNDSCHECK=1, NUMBA_CACHE_DIR=tmp_path)
    assert list(tmp_path.rglob("*.nbc"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_100_000_boxes_need_no_table_of_pairs(backend):
    """Such a table would take 10 GB even as booleans."""
    before, after = run_python(f"""
        import re, pathlib, mixnms
        from tests.support.boxes import make_clusters

        def print_peak_kilobytes():
            print(re.search(r"VmHWM:\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

        equal = make_clusters(0, 1, 100_000, jitter=0)
        apart = make_clusters(0, 100_000, 1, extent=1e6)
        mixnms.warm_up(nms=True, backend="{backend}")
        print_peak_kilobytes()
        for image in equal, apart:
            mixnms.merge(*image, backend="{backend}")
            mixnms.batched_nms(*image, 0.5, backend="{backend}")
        print_peak_kilobytes()
    """)
    assert int(after) - int(before) < 500_000
