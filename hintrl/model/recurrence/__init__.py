"""The gated delta rule, by which a token reads a state of fixed size in place of all earlier keys.

Here K counts key heads, and H is their width. The other axes that differ from `hintrl.model`'s are:

    Q  value heads per K    E  their width    X  channels of the convolution, per K    A  its taps
    C  tokens of a chunk    N  chunks         J  states that pass from one chunk to the next
"""
