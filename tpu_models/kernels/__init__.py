"""The ops that decide speed, each with an XLA reference and faster backends.

Shape suffixes, here and in the layers: B batch, T tokens, S sequences, C context positions, D model width,
N query heads, K key heads, H key size, V value size, E experts, P pages of one sequence.
"""
