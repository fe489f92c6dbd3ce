"""Reference implementations of the networks and updates, from torch's own modules, distributions and optimiser."""

from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal, TanhTransform, TransformedDistribution


def make_sequential(mlp, member, activation, layer_norm=False):
    """Return one member of an EnsembleMLP as an nn.Sequential, with a copy of its weights."""
    layers = []
    for weight, bias in zip(mlp.weights, mlp.biases, strict=True):
        linear = nn.Linear(*weight.shape[1:])
        linear.load_state_dict({"weight": weight[member].T, "bias": bias[member, 0]})
        norm = nn.LayerNorm(linear.out_features, elementwise_affine=False) if layer_norm else nn.Identity()
        layers += [linear, norm, activation()]
    return nn.Sequential(*layers[:-2])


def step_optimizer(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def assert_same_network(mlp, references, activation):
    for member, reference in enumerate(references):
        actual = make_sequential(mlp, member, activation)
        torch.testing.assert_close(list(actual.parameters()), list(reference.parameters()), atol=2e-5, rtol=1e-4)


class ReferenceSAC:
    def __init__(self, agent, args, scale_obs, reward_scale):
        self.args = args
        self.scale_obs = scale_obs
        self.reward_scale = reward_scale
        self.actor = make_sequential(agent.actor, 0, nn.ReLU)
        critics = [make_sequential(agent.critics.net, member, nn.ReLU, args.critic_layer_norm) for member in (0, 1)]
        self.critics = nn.ModuleList(critics)
        self.target_critics = deepcopy(self.critics)
        self.log_alpha = torch.tensor(args.alpha).log().requires_grad_()
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), args.policy_lr)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), args.q_lr)
        self.alpha_optimizer = torch.optim.Adam([self.log_alpha], args.policy_lr)

    def get_action(self, obs):
        mean, log_std = self.actor(self.scale_obs(obs)).chunk(2, -1)
        squashed = TransformedDistribution(Normal(mean, log_std.clamp(-20, 2).exp()), TanhTransform(cache_size=1))
        action = squashed.rsample()
        return action, squashed.log_prob(action).sum(-1)

    def compute_q_values(self, critics, obs, action):
        inputs = torch.cat([self.scale_obs(obs), action], -1)
        return [self.args.q_scale * critic(inputs).squeeze(-1) for critic in critics]

    def update(self, obs, action, reward, next_obs, terminated):
        args = self.args
        alpha = self.log_alpha.exp().item()
        reward = reward / self.reward_scale
        with torch.no_grad():
            next_action, log_prob = self.get_action(next_obs)
            next_q = torch.min(*self.compute_q_values(self.target_critics, next_obs, next_action))
            td_target = torch.where(terminated, reward, reward + args.gamma * (next_q - alpha * log_prob))
        qf_loss = sum(F.mse_loss(q_values, td_target) for q_values in self.compute_q_values(self.critics, obs, action))
        qf_loss = step_optimizer(self.critic_optimizer, qf_loss)
        action, log_prob = self.get_action(obs)
        actor_loss = (alpha * log_prob - torch.min(*self.compute_q_values(self.critics, obs, action))).mean()
        actor_loss = step_optimizer(self.actor_optimizer, actor_loss)
        if args.autotune:
            step_optimizer(self.alpha_optimizer, -(self.log_alpha * (log_prob.detach() + args.target_entropy)).mean())
        for target_param, param in zip(self.target_critics.parameters(), self.critics.parameters(), strict=True):
            target_param.data = (1 - args.tau) * target_param.data + args.tau * param.data
        return qf_loss, actor_loss


class ReferenceMember:
    """One member of the ensemble, with its own optimiser."""

    def __init__(self, model, member, args):
        self.net = make_sequential(model.net, member, nn.SiLU)
        outcome_dim = self.net[-1].out_features // 2
        self.max_log_var = nn.Parameter(torch.full((outcome_dim,), 0.5))
        self.min_log_var = nn.Parameter(torch.full((outcome_dim,), -10.0))
        linears = [layer for layer in self.net if isinstance(layer, nn.Linear)]
        groups = [{"params": [linear.weight]} for linear in linears]
        groups.append({"params": [self.max_log_var, self.min_log_var, *(linear.bias for linear in linears)]})
        self.optimizer = torch.optim.Adam(groups, args.model_lr)

    def predict_gaussian(self, inputs):
        mean, log_var = self.net(inputs).chunk(2, -1)
        log_var = self.max_log_var - F.softplus(self.max_log_var - log_var)
        log_var = self.min_log_var + F.softplus(log_var - self.min_log_var)
        return Normal(mean, (log_var / 2).exp())


class ReferenceEnsemble:
    def __init__(self, model, args):
        self.args = args
        self.members = [ReferenceMember(model, member, args) for member in range(args.ensemble_size)]

    def predict_gaussians(self, inputs):
        return [member.predict_gaussian(batch) for member, batch in zip(self.members, inputs, strict=True)]

    def update(self, gaussians, targets, extra_losses=None):
        """Minimise beta-NLL with weights of mean 1, plus `extra_losses[member]`."""
        weights = torch.stack([gaussian.variance.detach() ** self.args.model_nll_beta for gaussian in gaussians])
        weights /= weights.mean()
        for index, member in enumerate(self.members):
            for group, decay in zip(member.optimizer.param_groups, [*self.args.model_weight_decay, 0], strict=True):
                group["weight_decay"] = decay
            deviations = ((targets[index] - gaussians[index].mean) / gaussians[index].stddev).abs().detach()
            huber_weights = 20 / deviations.clamp(min=20) if self.args.model_nll_beta else 1
            loss = -2 * (huber_weights * weights[index] * gaussians[index].log_prob(targets[index])).mean()
            loss += 0.01 * (member.max_log_var.sum() - member.min_log_var.sum()) / len(self.members)
            step_optimizer(member.optimizer, loss + extra_losses[index] if extra_losses else loss)

    def assert_matches(self, model):
        assert_same_network(model.net, [member.net for member in self.members], nn.SiLU)
        for name in "max_log_var", "min_log_var":
            expected = torch.stack([getattr(member, name) for member in self.members])
            torch.testing.assert_close(getattr(model, name)[:, 0], expected)
