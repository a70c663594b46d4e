"""Which kind of `FormulaModel` a regression is."""

from tfbayes.annotations import Stored
from tfbayes.data.rows.rows import Rows
from tfbayes.formulas.imputation.encoder import gaps_in
from tfbayes.formulas.imputation.model import ImputingModel
from tfbayes.formulas.model import FormulaModel
from tfbayes.formulas.nonlinear.model import NonlinearModel
from tfbayes.formulas.specification import Specification


def formula_model(spec: Specification, table: Rows, learned: Stored = None) -> FormulaModel:
    if spec.nonlinear:
        return NonlinearModel(spec, table, learned)
    return (ImputingModel if gaps_in(spec, table.sample.x) else FormulaModel)(spec, table, learned)
