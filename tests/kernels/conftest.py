import pytest

ON_A_GPU = [pytest.param(f"{name} on a GPU", marks=pytest.mark.gpu) for name in ("torch", "triton")]


@pytest.fixture(params=["numpy", "jit", "torch", "triton", *ON_A_GPU])
def kernel(request, monkeypatch):
    """Runs a test once for each kernel. Without a GPU, Triton's interpreter runs the fused one."""
    name, _, variant = request.param.partition(" ")
    monkeypatch.setenv("FASTEV_KERNEL", name)
    if variant:
        from fastev.kernels import device

        def moved(values, from_host=device.from_host):
            tensor = from_host(values)
            return tensor._replace(data=tensor.data.cuda())

        monkeypatch.setattr(device, "from_host", moved)
    return name
