"""Operations with their own implementations for speed or for export."""
