# A random lexicon (--data.size N) or your own (--data.path FILE), with the fast recipe.
task: lexicon
name: discrete
