"""The only code that knows where things are in an AnnData object. Each rule is one module's job.

1. `_store`: a call reads the object once, into plain records, and writes once.
2. `_commit`: a write is all or nothing.
3. `_ledger`: a key is ours if our private array lists it. No other key is removed or overwritten.
4. `_private`: what users need not read is in one array in `obsm` and one in `varm`, which follow slices and `concat`.
5. `_migration`: older formats become today's as they are read. Nothing else knows of them.
6. `_store`: a fit is read only if every cell belongs to it. A new one replaces it, but for an embedding.
7. `_depths`: a cell's depth is its molecules in the chosen genes, plus those in genes that have been dropped.
8. `_depths`: stored totals are used only for counts that pass their check, cell by cell.
9. `_locating`: the counts are in `X`, or where `normalize` left them. If both could be, the user must say which.
10. `_replacing`: `X` is discarded only if we wrote it, or a layer holds the same values.
"""
