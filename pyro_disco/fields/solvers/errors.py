"""What the solvers raise when the constraints cannot be met."""


class InfeasibleError(ValueError):
    """No labelling of finite energy exists, or none was found."""
