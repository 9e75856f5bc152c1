"""Speculative decoding. A proposer guesses the next tokens, and an ordinary step verifies them.

The target samples at every position as it would have alone, and a guess is accepted if it equals that sample.
For a guess that is certain, this is rejection sampling: it passes with the target's probability of it, and
otherwise the sample stands, which is the residual distribution. A seed thus gives the same text either way.
"""
