//! How much of a conntrack table each owner of guests may hold.

/// In entries, for any one owner.
#[derive(Debug, PartialEq)]
pub struct Shares {
    /// With this many, it opens no more.
    pub refuse_at: usize,
    /// What it holds beyond this is cut. Without that, those who came first could leave nothing for the next.
    pub cut_to: usize,
}

impl Shares {
    /// `held` has each owner's count. The room above these shares is the host's, and takes what is opened between
    /// two counts.
    pub fn new(table: usize, held: &[usize]) -> Self {
        let eighth = table / 8;
        Self {
            refuse_at: fair_level(held, 4 * eighth).min(2 * eighth),
            cut_to: fair_level(held, 5 * eighth).min(3 * eighth),
        }
    }

    /// While all guests together hold fewer, no owner has reached its share.
    pub fn least_to_matter(table: usize) -> usize {
        Self::new(table, &[]).refuse_at
    }
}

/// The most that each may keep, if all are to fit `room` and the smaller ones lose nothing.
fn fair_level(held: &[usize], mut room: usize) -> usize {
    let mut held = held.to_vec();
    held.sort_unstable();
    for (served, &count) in held.iter().enumerate() {
        let level = room / (held.len() - served);
        if count > level {
            return level;
        }
        room -= count;
    }
    usize::MAX
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLE: usize = 8000;

    #[test]
    fn one_owner_gets_a_quarter() {
        assert_eq!(Shares::new(TABLE, &[7000]), Shares { refuse_at: 2000, cut_to: 3000 });
        assert_eq!(Shares::least_to_matter(TABLE), 2000);
    }

    #[test]
    fn when_half_is_taken_only_the_largest_are_refused() {
        assert_eq!(Shares::new(TABLE, &[2000, 100, 1900, 500]), Shares { refuse_at: 1700, cut_to: 3000 });
    }

    #[test]
    fn greedy_owners_that_come_in_turn_neither_fill_the_table_nor_starve_the_last() {
        const BETWEEN_COUNTS: usize = 50;
        let mut held = Vec::new();
        for _ in 0..40 {
            held.push(0);
            for _ in 0..100 {
                let shares = Shares::new(TABLE, &held);
                held.iter_mut().for_each(|count| *count = shares.cut_to.min(*count));
                if let Some(count) = held.last_mut().filter(|count| **count < shares.refuse_at) {
                    *count += BETWEEN_COUNTS;
                }
                assert!(held.iter().sum::<usize>() <= TABLE * 5 / 8 + BETWEEN_COUNTS);
            }
            let equal_part = TABLE / 2 / held.len();
            assert!(held.iter().all(|&count| count >= equal_part.min(TABLE / 4)), "{held:?}");
        }
    }
}
