"""bf16, torch.compile and CUDA, each against eager float32."""

import copy

import pytest
import torch
from support import SCRIPTS, collected, gradients_of_update, rows, train, weights

# The bound on the gradient's relative error, and on the first minibatch's log-ratios.
TOLERANCE = {"fp32": (1e-3, 1e-5), "tf32": (2e-2, 1e-3), "bf16": (1e-1, 1e-2)}
CUDA = [f"--cuda --precision {precision} {mode}" for precision in ("fp32", "bf16") for mode in ("", "--compile")]
ON_CUDA = [pytest.param(name, flags, marks=pytest.mark.cuda) for name in SCRIPTS for flags in CUDA]
COMPILED = [
    ("ppo_procgen_hd", "--compile"),
    ("softmoe_procgen", "--compile --precision bf16"),
    ("vsop_3d", "--compile"),
]
PATHS = [*((name, "--precision bf16") for name in SCRIPTS), *COMPILED, *ON_CUDA]


@pytest.fixture(autouse=True)
def fresh_torch():
    yield
    torch.compiler.reset()
    torch.set_float32_matmul_precision("highest")


def check_update(script, args, agent, rollout):
    """The same samples and masks through this path, and through eager float32 on the CPU."""
    gradient_bound, ratio_bound = TOLERANCE["tf32" if args.cuda and args.precision == "fp32" else args.precision]
    plain = script.make_agent(args.as_config() | {"precision": "fp32"})
    plain.load_state_dict(agent.state_dict())
    samples = torch.arange(32, device=rollout.frames.device)
    batch = {name: column[samples] for name, column in script.make_batch(args, rollout).items()}
    masks = (
        [[mask.to(samples.device) for mask in copy.deepcopy(plain).draw_network()]] if hasattr(args, "dropout") else []
    )
    inputs = [rollout.observations(samples), *map(tuple, masks), batch]
    script.make_optimizer(agent, 0.0, 1e-5)
    fast_loss = script.speed_up(script.compute_loss, args)
    for _ in range(4):  # a CUDA graph is recorded on the second call and replayed from the third
        fast_loss(args, agent, *inputs)[0].div(4).backward()
    script.compute_loss(args, plain, *torch.utils._pytree.tree_map(torch.Tensor.cpu, inputs))[0].backward()
    ours, expected = (torch.cat([p.grad.flatten().cpu() for p in net.parameters()]) for net in (agent, plain))
    assert (ours - expected).norm() < gradient_bound * expected.norm()
    if not masks:  # VSOP's masks differ between acting and updating, by design
        logged = gradients_of_update(script, args, agent, rollout)[1]
        assert abs(logged["losses/old_approx_kl"]) < ratio_bound and logged["losses/approx_kl"] < ratio_bound**2 + 1e-7


def check_acting(script, args, agent, rollout):
    fast_act, frames = (
        script.speed_up(script.act, args),
        rollout.observations(torch.arange(4, device=rollout.frames.device)),
    )

    @torch.no_grad()
    def act():
        masks = [agent.draw_network()] if hasattr(args, "dropout") else []
        return [part.clone() for part in fast_act(agent, frames, *masks, args.micro_batch_size)]

    results = [act() for _ in range(40)]
    actions, log_probs = (torch.stack([result[i][0] for result in results]) for i in (0, 1))
    assert len(actions.unique()) > 8
    if hasattr(args, "dropout"):  # one action has a new probability under each new mask
        assert len(log_probs.unique()) > 15
    with torch.no_grad():
        agent.actor.bias[3] += 50
    assert (act()[0] == 3).all()


@pytest.mark.parametrize(("name", "flags"), PATHS)
def test_a_fast_path_matches_eager_float32_and_stays_live(name, flags):
    pieces = collected(name, flags)
    check_update(*pieces)
    check_acting(*pieces)


@pytest.mark.parametrize(("name", "flags"), [COMPILED[0], *ON_CUDA])
def test_a_run_moves_between_paths_and_sees_each_new_rate(name, flags, tmp_path):
    train(name, tmp_path, "--anneal-lr --total-timesteps 64")
    before = weights(tmp_path)
    train(name, tmp_path, f"--anneal-lr --total-timesteps 256 {flags} --eval-episodes 0")
    assert any((before[key] != value).any() for key, value in weights(tmp_path).items())
    train(name, tmp_path, "--anneal-lr --total-timesteps 320")
    rates = [row["charts/learning_rate"] for row in rows(tmp_path)]
    assert [rate / rates[0] for rate in rates] == pytest.approx([1, 0.75, 0.5, 0.25, 0.2])
    assert torch.load(tmp_path / "checkpoint.pt")["optimizer"]["param_groups"][0]["lr"] == rates[-1]
