"""The only code that knows where things are in an AnnData object. Each rule is one function's job.

1. `_store.read_stored`: what earlier calls have stored is read once, into plain records.
2. `_commit.commit`: a call writes once, all or nothing.
3. `_ledger.write_entry`: a key is ours if our private array lists it. No other key is removed or overwritten.
4. `_private.pack`: what users need not read is in one array in `obsm` and one in `varm`, which follow any slice.
5. `_migration.migrated`: older formats become today's as they are read. Nothing else knows of them.
6. `_fits.fit_of`: a fit is read only if every cell belongs to it. A new one replaces it, but for an embedding.
7. `_depths.measure`: a cell's total is its molecules in the chosen genes, plus those in genes that were dropped.
8. `_checking.passes_check`: stored totals are used only for counts that pass their check, cell by cell.
9. `_locating.counts_layer`: the counts are in `X`, or where `normalize` left them. If both could be, we ask which.
10. `_replacing.layer_to_keep_x`: `X` is discarded only if we wrote it, or a layer holds the same values.
"""
