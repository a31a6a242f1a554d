"""What the status page and the evidence report look like: one stylesheet, shared macros, and the plots.

``timeline`` and ``habits`` turn data into coordinates, and the macros in ``templates/`` draw those as inline
SVG. Nothing here runs a script or loads anything from elsewhere. It may import ``audit`` and all below it.
"""
