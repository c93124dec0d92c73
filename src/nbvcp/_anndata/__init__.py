"""Between AnnData and arrays: reading the user's side, our stored records, and all-or-nothing writing."""
