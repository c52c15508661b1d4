"""A training process that kills itself, for the test of resuming."""

import itertools
import os
import signal
import threading

import detlab
from detlab.training import checkpoints, trainer


def train_until_killed(options, out, during, after, fraction):
    """Die within the `after`-th step, or with a `fraction` of the `after`-th file written."""
    calls, train_step, fsync = itertools.count(1), trainer.Trainer._train_step, os.fsync

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def doomed_batch(self):
        if next(calls) == after:
            threading.Timer(fraction / 50, die).start()
        return train_step(self)

    def doomed_write(descriptor):
        if next(calls) == after:
            os.ftruncate(descriptor, int(os.fstat(descriptor).st_size * fraction))
            die()
        fsync(descriptor)

    checkpoints.SAVING_SHARE = 1e9  # save after every epoch
    if during == "save":
        os.fsync = doomed_write
    else:
        trainer.Trainer._train_step = doomed_batch
    detlab.train(**options, resume=True, out=out)
