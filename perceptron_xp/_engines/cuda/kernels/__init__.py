"""The training kernels, and the device functions that all of the engine's kernels use.

=================  ====================================================================
`layout`           The arrays that kernels exchange, and loads from a `Matrix`.
`scoring`          Approximate scores, top-score tracking and the reference score's sum.
`preparation`      The parallel work before a scan: norms, Gram entries and scores.
`tile_scores`      One scan program's scores, and their correction after a mistake.
`scan`             The sequential search for a block's mistakes.
`update`           The weight updates for those mistakes.
=================  ====================================================================

Upper-case names are compile-time constants. A `*_kernel` is launched from the host, by
`launcher.Launcher`; every other jitted function is called from device code.
"""
