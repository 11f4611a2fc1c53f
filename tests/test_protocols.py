"""Research set-ups that the protocols must carry as they are, each against an ordinary PyTorch loop."""

import torch
from torch.nn.functional import softplus

import purefit as pf
from tests.helpers import Graphs, assert_close, examples, mlp_params


def mlp(params, x):
    return pf.nn.linear(params["output"], pf.nn.linear(params["hidden"], x).tanh())


def tracked(params):
    return pf.tree.map(lambda leaf: leaf.clone().requires_grad_(), params)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def test_a_gan_with_two_optimizers(tmp_path):
    def critic_cost(critic, generator, real, noise):
        return (softplus(-mlp(critic, real)) + softplus(mlp(critic, pf.nn.linear(generator, noise)))).mean()

    def generator_cost(generator, critic, real, noise):
        return softplus(-mlp(critic, pf.nn.linear(generator, noise))).mean()

    def make_step(cost, optimizer):
        grad_fn = pf.gradient(lambda own, other, batch, key: pf.Loss.mean(cost(own, other, *batch), 8))
        return pf.make_train_step(grad_fn, optimizer)

    adam, sgd = pf.optim.adam(0.01, (0.5, 0.9)), pf.optim.sgd(0.05, 0.5)
    critic_step, generator_step = make_step(critic_cost, adam), make_step(generator_cost, sgd)

    def gan_step(state, batch):
        critic, critic_logs = critic_step(state["critic"].replace(buffers=state["generator"].params), batch)
        generator, logs = generator_step(state["generator"].replace(buffers=critic.params), batch)
        state = {"critic": critic.replace(buffers={}), "generator": generator.replace(buffers={})}
        return state, {"critic": critic_logs["loss"], "generator": logs["loss"]}

    critic, generator = mlp_params(), pf.tree.cast(pf.nn.init_linear(pf.random.key(1), 3, 3), torch.float64)
    first = {"critic": pf.init_state(critic, adam, 0), "generator": pf.init_state(generator, sgd, 1)}
    batches = pf.data.batches((examples(32)[0] + 2, examples(32, 1)[0]), 8)
    step = pf.jit(gan_step, donate=True, backend=(graphs := Graphs()))
    for steps in (9, 20):  # stopped once, and resumed
        *_, (state, _) = pf.train(step, first, batches, steps, tmp_path)

    critic, generator = tracked(critic), tracked(generator)
    critic_optimizer = torch.optim.Adam(pf.tree.leaves(critic), 0.01, (0.5, 0.9))
    generator_optimizer = torch.optim.SGD(pf.tree.leaves(generator), 0.05, 0.5)
    for number in range(20):
        descend(critic_optimizer, critic_cost(critic, generator, *batches[number]))
        descend(generator_optimizer, generator_cost(generator, critic, *batches[number]))
    assert_close((state["critic"].params, state["generator"].params), (critic, generator), 1e-9)
    assert len(graphs) == 1


def test_a_moving_average_teacher_and_an_annealed_coefficient():
    def cost(student, teacher, coefficient, x, y):
        disagreement = (mlp(student, x) - mlp(teacher, x + 0.1)).square().mean()
        return (mlp(student, x)[:, 0] - y).square().mean() + coefficient * disagreement

    def loss_fn(params, buffers, batch, key):
        return pf.Loss.mean(cost(params, buffers["teacher"], buffers["coefficient"], *batch), len(batch[0]))

    optimizer = pf.optim.chain(pf.optim.adam(0.02), pf.optim.moving_average(0.9))
    train_step, ramp = pf.make_train_step(pf.gradient(loss_fn), optimizer), pf.optim.warmup(2.0, 10)

    def teaching_step(state, batch):
        buffers = {"teacher": pf.optim.averaged_params(state.opt_state), "coefficient": ramp(state.step)}
        state, logs = train_step(state.replace(buffers=buffers), batch)
        return state.replace(buffers={}), logs

    batches = pf.data.batches(examples(32), 8)
    step = pf.jit(teaching_step, backend=(graphs := Graphs()))
    *_, (state, _) = pf.train(step, pf.init_state(mlp_params(), optimizer), batches, 20)

    student, teacher = tracked(mlp_params()), mlp_params()
    adam = torch.optim.Adam(pf.tree.leaves(student), 0.02)
    for number in range(20):
        descend(adam, cost(student, teacher, 2.0 * min(1, (number + 1) / 10), *batches[number]))
        share = 0.1 if number else 1.0
        teacher = pf.tree.map(lambda old, new, share=share: old.lerp(new.detach(), share), teacher, student)
    assert_close((state.params, pf.optim.averaged_params(state.opt_state)), (student, teacher), 1e-9)
    assert len(graphs) == 1
