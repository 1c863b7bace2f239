import numpy as np
import pytest

from ann.core.activations import ACTIVATIONS

DEFINITIONS = {
    "leaky-relu": lambda z: np.where(z > 0, z, 0.01 * z),
    "gelu": lambda z: 0.5 * z * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3))),
    "mish": lambda z: z * np.tanh(np.logaddexp(0, z)),
    "selu": lambda z: 1.05070098735548 * np.where(z > 0, z, 1.67326324235438 * np.expm1(z)),
}


@pytest.mark.parametrize("name", DEFINITIONS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-8), ("float32", 3e-6)])
def test_activation_matches_definition(name, dtype, tolerance):
    z = np.linspace(-40, 40, 2000).astype(dtype)
    definition, exact_z, step = DEFINITIONS[name], z.astype(float), 1e-5
    expected_derivative = (definition(exact_z + step) - definition(exact_z - step)) / (2 * step)
    value = ACTIVATIONS[name].value(np, z)
    derivative = ACTIVATIONS[name].derivative(np, z, value)
    assert value.dtype == derivative.dtype == dtype
    np.testing.assert_allclose(value, definition(exact_z), rtol=tolerance, atol=tolerance)
    np.testing.assert_allclose(derivative, expected_derivative, atol=tolerance)


@pytest.mark.parametrize("name", DEFINITIONS)
def test_activation_does_not_overflow(name):
    z = np.array([-1e37, 1e37], "float32")
    with np.errstate(over="raise", invalid="raise"):
        value = ACTIVATIONS[name].value(np, z)
        derivative = ACTIVATIONS[name].derivative(np, z, value)
    np.testing.assert_allclose(derivative, [0, value[1] / z[1]], atol=0.011)
