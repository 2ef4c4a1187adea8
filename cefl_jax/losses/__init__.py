"""Pure loss functions. Each returns one value per anchor, and the caller averages them."""
