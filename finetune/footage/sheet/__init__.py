"""The contact sheet: one offline page on which every sample plays beside its caption."""
