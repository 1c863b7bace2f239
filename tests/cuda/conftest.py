import gc

import pytest

from ann.backends import DeviceError, open_backend
from tests.cuda import fake_cupy
from tests.cuda.emulator import Emulator


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    emulator = Emulator(tmp_path_factory.mktemp("kernels"))
    yield emulator
    emulator.close()


@pytest.fixture
def fake_gpu_host(monkeypatch, emulator):
    """During the test, `import cupy` gives the fake."""
    host = fake_cupy.install(monkeypatch, emulator)  # skips the test if CuPy is missing
    # The emulator copies every array at every launch, so keep the chunks of feeds short.
    monkeypatch.setattr("ann.backends.cuda.executable.MAX_STEPS_PER_CHUNK", 10)
    monkeypatch.setattr("ann.backends.cuda.cublas.WORKSPACE_BYTES", 1024)
    gc.freeze()  # a collection over all imported modules takes half a second
    yield host
    gc.collect()
    gc.unfreeze()
    assert not host.early_frees


@pytest.fixture
def fake_gpu(fake_gpu_host):
    return open_backend("cuda", fallback=False)


@pytest.fixture
def real_gpu():
    try:
        return open_backend("cuda", fallback=False)
    except DeviceError as error:
        pytest.skip(str(error))


@pytest.fixture(params=["fake_gpu", pytest.param("real_gpu", marks=pytest.mark.gpu)])
def gpu(request):
    """The CUDA back end. A test that takes it runs on the fake, and again on a real GPU."""
    return request.getfixturevalue(request.param)
