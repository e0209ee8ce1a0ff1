"""From whatever text the user has, or none, to rows of token ids."""
