"""`detlab val`."""

from detlab.api import validation
from detlab.cli.common import command
from detlab.cli.scores_table import print_scores

val = command(validation.val, print_scores)
