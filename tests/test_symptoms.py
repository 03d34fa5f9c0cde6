"""A sound run on its defaults gets no advice to change them."""

import pytest

from mindling.train.report.reporter import Symptoms


@pytest.mark.parametrize("norms", [[116, 44, 154, 19, 85, 24, 16], [0]], ids=["dpo", "grpo with equal rewards"])
def test_a_stages_usual_gradient_is_no_symptom(norms):
    symptoms = Symptoms()
    assert not [advice for norm in norms * 60 for advice in symptoms.observe(norm, None, 0)]
