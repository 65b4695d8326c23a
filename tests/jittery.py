"""Parity with steps that take a random time, which no seed decides. They are slower on later ranks."""

import asyncio
import os
import random

import parity


class Jittery(parity.Parity):
    async def step(self, action):
        await asyncio.sleep(random.SystemRandom().uniform(0, 0.05 + 0.15 * int(os.environ.get("RANK", 0))))
        return super().step(action)
