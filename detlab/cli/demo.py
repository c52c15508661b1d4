"""`detlab demo`."""

from detlab.api import ablation
from detlab.cli.ablate import print_study
from detlab.cli.common import command

demo = command(ablation.demo, print_study)
