"""Payload filters.

    parser.py         validates a filter's JSON into a `Condition` tree
    evaluator.py      translates a `Condition` to a plan
    plans.py          the nodes of a plan, which order themselves by cost
    columns.py        the terms of one payload key, and the ranges of them that a condition selects
    matcher.py        runs a plan on one version of an index, and caches the result
    payload_index.py  builds and updates the stored terms
    paths.py          parses payload keys
    projection.py     selects parts of a payload
    rewrite.py        combines and rewrites filters in their JSON form

A new condition takes a field in parser.py and a branch in evaluator.py.
"""
