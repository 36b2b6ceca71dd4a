from product_checks import ProductChecks


class TestProducts(ProductChecks):
    row_counts = (1, 17)
    rounds_int4_weights = True
