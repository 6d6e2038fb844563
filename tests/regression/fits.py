from pyro_disco import DiscoRegressor


def fit(x, y, num_steps=100, support="auto", **options):
    return DiscoRegressor(0, num_steps=num_steps, support=support).fit(x, y, **options)
