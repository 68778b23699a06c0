"""Products whose operands are scaled, packed, gathered or shifted, or whose sum is split."""
