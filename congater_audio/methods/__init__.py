"""Ways to fit gates, one file or folder each. `fitting` imports them, since `reversal` must load without extras."""
