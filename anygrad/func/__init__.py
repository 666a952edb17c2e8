"""Function transforms. They compose with each other, with autograd and with `compile`."""

from anygrad.func.autodiff import grad, grad_and_value, hessian, jacfwd, jacrev, jvp, vjp
from anygrad.func.functional_modules import functional_call, stack_module_state
from anygrad.func.vmap_transform import vmap

__all__ = [
    "grad", "grad_and_value", "vjp", "jvp", "vmap", "jacrev", "jacfwd", "hessian",
    "functional_call", "stack_module_state",
]  # fmt: skip
