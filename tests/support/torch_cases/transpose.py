from support.torch_cases import IMAGE, X

PLAIN = {"transpose": lambda x, perm: [x.permute(perm)]}
CASES = [("transpose", [IMAGE], {"perm": [2, 0, -1, 1]})]
REFUSALS = [
    ("transpose", (X, [0, 1, 1]), "each axis once"),
    ("transpose", (X, [0, 1, -5]), "each axis once"),
]
