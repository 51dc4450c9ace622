"""Give a SciPy routine a rule, check it, and take its Hessian."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

import chainrax as cr


@cr.custom_rule(forward=True)
def bessel(x, *, order):
    """The Bessel function of the first kind, computed on the host."""

    def on_host(x):
        return np.asarray(scipy.special.jv(order, x), x.dtype)

    return jax.pure_callback(on_host, x, x, vmap_method="expand_dims")


@bessel.def_rrule
def bessel_rrule(x, *, order):
    # Calling `bessel`, not `bessel.primal`, gives every higher derivative this rule.
    slope = (bessel(x, order=order - 1) - bessel(x, order=order + 1)) / 2
    return bessel(x, order=order), lambda dy: dy * slope


bessel.def_example(lambda: (jnp.array([0.5, 2.0]),), kwargs={"order": 0})

if __name__ == "__main__":
    x = jnp.array([0.5, 2.0])
    print(cr.check_rrule(bessel, x, kwargs={"order": 0}, order=2))
    hessian = jax.hessian(lambda x: bessel(x, order=0).sum())(x)
    print("Hessian's diagonal:", np.diag(hessian).round(4))
    print("SciPy's:           ", scipy.special.jvp(0, np.float64(x), 2).round(4))
