"""Reverse-mode differentiation of programs. A gradient is again a program, so derivatives go to any order.

`normal_form` leaves three kinds of step, and each has its reverse: a nest in `nests`, a procedure in `tapes`, and a
loop of the host in `gradients`.
"""
