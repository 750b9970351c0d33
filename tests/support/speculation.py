"""The flags that give a server each kind of draft."""

import json

from vllm_ascend_k3.fixtures import drafts


def speculate(method, count, **options):
    return f"--speculative-config={json.dumps({'method': method, 'num_speculative_tokens': count} | options)}"


MTP = speculate("mtp", 2)
GQA = speculate("dspark", 7, model=str(drafts.DSPARK_GQA))
MLA = speculate("dspark", 5, model=str(drafts.DSPARK_MLA))
