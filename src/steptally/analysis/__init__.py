"""Every number that a command shows, as data. Nothing here prints.

What a reader should know about an answer, such as a run that was left out, comes with it as
`notes`. With the index built, a summary does without numpy.
"""
