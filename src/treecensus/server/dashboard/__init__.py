"""Operations dashboard that shows the runs, tiles and results in a store."""
