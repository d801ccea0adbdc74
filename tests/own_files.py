"""Logs and weights as other programs save them."""

from pathlib import Path

import gymnasium
import numpy as np
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.record_writer import RecordWriter


def write_events(folder, tag, points, file=1):
    path = Path(folder, f"events.out.tfevents.{file}.host")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as stream:
        writer = RecordWriter(stream)
        for step, value in points:
            summary = summary_pb2.Summary(value=[{"tag": tag, "simple_value": value}])
            event = event_pb2.Event(wall_time=file, step=step, summary=summary)
            writer.write(event.SerializeToString())
    return path


def sb3_zip(path, inputs, actions, seed=None, **policy_kwargs):
    from stable_baselines3 import PPO

    env = gymnasium.Env()
    env.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (inputs,), np.float32)
    env.action_space = gymnasium.spaces.Discrete(actions)
    model = PPO("MlpPolicy", env, policy_kwargs=policy_kwargs, seed=seed, device="cpu")
    model.save(path)
    return model
