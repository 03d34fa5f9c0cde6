"""Python imports this as it starts. So every process with this folder on its PYTHONPATH has the simulated card."""

import simulated_card

simulated_card.install()
