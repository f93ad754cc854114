from normfuse.functional import Branch as Branch
