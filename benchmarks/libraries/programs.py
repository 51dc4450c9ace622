"""One program for each library. Each imports its library, and takes a few gradients."""

import jax
import jax.numpy as jnp
import numpy as np

KEY = jax.random.key(0)


def normal(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape))


def descend(loss, parameters, steps=3, rate=0.01):
    gradient = jax.jit(jax.grad(loss))
    for _ in range(steps):
        slopes = gradient(parameters)
        parameters = jax.tree.map(lambda x, dx: x - rate * dx, parameters, slopes)
    return parameters


def jaxopt():
    """Tune a ridge penalty through a solver, under a constraint to the simplex."""
    import jaxopt

    x, y = normal(0, 12, 4), normal(1, 12)

    def ridge(w, penalty):
        return jnp.mean((x[:8] @ w - y[:8]) ** 2) + jnp.exp(penalty) * jnp.sum(w**2)

    def validation(penalty):
        solver = jaxopt.GradientDescent(ridge, stepsize=0.1, maxiter=500, tol=1e-6)
        w = solver.run(jnp.zeros(4), penalty).params
        w = jaxopt.projection.projection_simplex(w)
        return jnp.mean((x[8:] @ w - y[8:]) ** 2)

    return descend(validation, jnp.array(-1.0))


def ott():
    """Move a cloud of points towards another by entropic transport."""
    from ott.geometry.pointcloud import PointCloud
    from ott.solvers import linear

    def loss(x):
        plan = linear.solve(PointCloud(x, normal(1, 5, 2), epsilon=0.5), threshold=1e-5)
        return plan.reg_ot_cost + jnp.sum(plan.matrix**2)

    return descend(loss, normal(0, 4, 2))


def qpax():
    """Learn the cost of a quadratic program from its solution."""
    import qpax

    def loss(parameters):
        (root, q), a, b = parameters, jnp.ones((1, 3)), jnp.ones(1)
        cost, bounds = root @ root.T + jnp.eye(3), (-jnp.eye(3), jnp.zeros(3))
        x = qpax.solve_qp_primal(
            cost, q, a, b, *bounds, target_kappa=1e-7, solver_tol=1e-9
        )
        return jnp.sum((x - jnp.array([0.2, 0.5, 0.3])) ** 2)

    with jax.enable_x64(True):
        return descend(loss, (normal(0, 3, 3) / 2, normal(1, 3) / 4))


def quadax():
    """Fit the width and the upper limit of an integral."""
    import quadax

    def loss(p):
        area, _ = quadax.quadgk(
            lambda t, w: jnp.exp(-w * t**2), jnp.array([0.0, p[1]]), (p[0],)
        )
        return (area - 0.5) ** 2

    return descend(loss, jnp.array([1.3, 2.0]))


def distrax():
    """Fit a squashed normal and a mixture by their densities and draws."""
    import distrax

    def loss(p):
        base = distrax.Normal(p[0], jax.nn.softplus(p[1]))
        draws, logs = distrax.Transformed(base, distrax.Tanh()).sample_and_log_prob(
            seed=KEY
        )
        entropy = distrax.Categorical(logits=p[2]).entropy()
        return (
            jnp.sum(logs + draws**2)
            - entropy
            + distrax.Gamma(jnp.exp(p[0]), 2.0).sample(seed=KEY).sum()
        )

    return descend(loss, normal(0, 3, 4) / 2)


def blackjax():
    """Draw from a logistic regression with Hamiltonian Monte Carlo."""
    import blackjax

    x, y = normal(0, 20, 3), normal(1, 20) > 0

    def density(w):
        return jnp.sum(jax.nn.log_sigmoid(jnp.where(y, x @ w, -x @ w))) - w @ w / 2

    sampler = blackjax.hmc(density, 0.1, jnp.ones(3), 5)
    state, step = sampler.init(jnp.zeros(3)), jax.jit(sampler.step)
    for key in jax.random.split(KEY, 10):
        state, _ = step(key, state)


def flowjax():
    """Take the gradient of a spline flow's likelihood."""
    import equinox as eqx
    import paramax
    from flowjax import bijections, distributions, flows

    flow = flows.coupling_flow(
        KEY,
        base_dist=distributions.Normal(jnp.zeros(2)),
        transformer=bijections.RationalQuadraticSpline(knots=3, interval=3),
        flow_layers=2,
        nn_width=4,
    )

    def loss(flow):
        return -paramax.unwrap(flow).log_prob(normal(0, 6, 2)).mean()

    eqx.filter_jit(eqx.filter_grad(loss))(flow)


def jax_md():
    """Fit a potential to forces, which differentiates the energy twice."""
    from jax_md import energy, quantity, space

    displacement, _ = space.periodic(4.0)
    positions = jnp.array([[0.0, 0.0], [1.2, 0.1], [0.3, 1.3], [1.5, 1.4]])

    def loss(p):
        potential = energy.lennard_jones_pair(displacement, sigma=p[0], epsilon=p[1])
        return jnp.mean((quantity.force(potential)(positions) - normal(0, 4, 2)) ** 2)

    return descend(loss, jnp.array([1.0, 0.8]), rate=1e-4)


def jaxlie():
    """Align points by a rigid motion, from the identity."""
    import jaxlie

    def loss(twist):
        motion = jaxlie.SE3.exp(twist)
        moved = jax.vmap(motion.apply)(normal(0, 5, 3))
        return jnp.sum((moved - normal(1, 5, 3)) ** 2) + jnp.sum(motion.log() ** 2)

    return descend(loss, jnp.zeros(6))


def e3nn_jax():
    """Move points to match their spherical harmonics."""
    import e3nn_jax as e3nn

    def loss(x):
        harmonics = e3nn.spherical_harmonics("1o + 2e + 3o", x, True)
        radial = e3nn.bessel(jnp.linalg.norm(x, axis=-1), 3, 3.0)
        return jnp.sum(harmonics.array * normal(1, 4, 15)) + jnp.sum(radial**2)

    return descend(loss, normal(0, 4, 3))


def rlax():
    """Learn action values against a target that is held still, with a clipped error."""
    import rlax

    states, following = normal(0, 8, 3), normal(1, 8, 3)
    actions, rewards, discounts = jnp.arange(8) % 2, normal(2, 8), jnp.full(8, 0.9)

    def loss(w):
        now, then = (jax.nn.relu(s @ w[0]) @ w[1] for s in (states, following))
        errors = jax.vmap(rlax.q_learning)(now, actions, rewards, discounts, then)
        return jnp.mean(rlax.l2_loss(rlax.clip_gradient(errors, -0.1, 0.1)))

    return descend(loss, (normal(3, 3, 5), normal(4, 5, 2)))


def tinygp():
    """Fit a Gaussian process by its likelihood."""
    import tinygp

    times = jnp.linspace(0, 5, 10)

    def loss(p):
        kernel = jnp.exp(p[0]) * tinygp.kernels.Matern32(jnp.exp(p[1]))
        process = tinygp.GaussianProcess(kernel, times, diag=jax.nn.softplus(p[2]))
        return -process.log_probability(jnp.sin(times))

    return descend(loss, jnp.array([0.1, -0.2, -2.0]))


def exponax():
    """Recover the start of a Burgers flow from its end."""
    import exponax

    stepper = exponax.stepper.Burgers(1, 1.0, 16, 0.01)
    return descend(
        lambda u: jnp.sum(exponax.repeat(stepper, 5)(u) ** 4), normal(0, 1, 16)
    )


def dm_pix():
    """Restore a picture by its structural similarity, after a change of hue."""
    import dm_pix

    target = jax.nn.sigmoid(normal(0, 8, 8, 3))

    def loss(logits):
        image = dm_pix.adjust_hue(jax.nn.sigmoid(logits), 0.1)
        return -dm_pix.ssim(image, target, filter_size=3)

    return descend(loss, normal(1, 8, 8, 3))


def jaxoplanet():
    """Fit the transit of a planet on an eccentric orbit."""
    from jaxoplanet.light_curves import limb_dark_light_curve
    from jaxoplanet.orbits.keplerian import Central, System

    def loss(p):
        system = System(Central()).add_body(
            period=3.0,
            radius=p[0],
            impact_param=p[1],
            eccentricity=p[2],
            omega_peri=0.4,
        )
        curve = limb_dark_light_curve(system, jnp.array([0.3, 0.2]))
        return jnp.sum((curve(jnp.linspace(-0.05, 0.05, 8)) + 0.005) ** 2)

    return descend(loss, jnp.array([0.1, 0.3, 0.2]))


def dynamiqs():
    """Tune the drive of a qubit."""
    import dynamiqs as dq

    def loss(p):
        hamiltonian = p[0] * dq.sigmax() + p[1] * dq.sigmaz()
        times = jnp.linspace(0, 1, 3)
        result = dq.sesolve(hamiltonian, dq.ground(), times, progress_meter=False)
        return dq.expect(dq.sigmaz(), result.final_state).real

    return descend(loss, jnp.array([0.8, 0.3]))


def s2fft():
    """Fit the spherical harmonic coefficients of a map."""
    import s2fft

    def loss(parts):
        orders = jnp.abs(jnp.arange(-3, 4)) <= jnp.arange(4)[:, None]
        image = s2fft.inverse_jax(orders * (parts[0] + 1j * parts[1]), 4)
        return jnp.sum(jnp.abs(image - normal(1, 4, 7)) ** 2)

    with jax.enable_x64(True):
        return descend(loss, normal(0, 2, 4, 7))


def fmmax():
    """Design a grating for its reflection."""
    import fmmax

    lattice = fmmax.LatticeVectors(0.9 * fmmax.X, 0.9 * fmmax.Y)
    expansion = fmmax.generate_expansion(lattice, 5)

    def loss(density):
        layers = [
            fmmax.eigensolve_isotropic_media(
                jnp.array(0.63),
                jnp.array([0.3, 0.1]),
                lattice,
                permittivity,
                expansion,
                formulation=fmmax.Formulation.FFT,
            )
            for permittivity in (jnp.ones((1, 1)) + 0j, 2 + jnp.tanh(density) + 0.01j)
        ]
        stack = fmmax.stack_s_matrix([*layers, layers[0]], [jnp.array(0.3)] * 3)
        return jnp.abs(stack.s21[0, 0]) ** 2

    return descend(loss, normal(0, 6, 6))


def tensorflow_probability():
    """Fit a von Mises, a Student's t and a truncated normal."""
    from tensorflow_probability.substrates.jax import distributions as tfd

    x = normal(0, 5)

    def loss(p):
        scale = jax.nn.softplus(p)
        return -(
            tfd.VonMises(p[0], scale[1]).log_prob(x)
            + tfd.StudentT(2 + scale[2], p[0], 1.0).log_prob(x)
            + tfd.TruncatedNormal(p[0], scale[1], -4.0, 4.0).log_prob(x)
        ).sum()

    return descend(loss, jnp.array([0.2, 0.5, 1.0]))


ALL = [quadax, ott, jaxopt, qpax, distrax, blackjax, flowjax, jax_md, jaxlie, e3nn_jax]
ALL += [rlax, tinygp, exponax, dm_pix]
# These five were scored before anything was mended for them.
ALL += [jaxoplanet, dynamiqs, s2fft, fmmax, tensorflow_probability]
IGNORED = {"rlax": ["clip_gradient"]}
"""The rules that are wrong on purpose, as a user of each library would list them."""
