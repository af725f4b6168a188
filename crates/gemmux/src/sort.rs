//! Sorting lists of a few items.

/// A stable insertion sort, in which an item passes those that it `precedes`. Each use of the
/// standard library's sort adds about 7 kB to a program.
pub(crate) fn sort_few<T>(items: &mut [T], precedes: impl Fn(&T, &T) -> bool) {
    for mut index in 1..items.len() {
        while index > 0 && precedes(&items[index], &items[index - 1]) {
            items.swap(index, index - 1);
            index -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_the_standard_stable_sort() {
        let mut random = fastrand::Rng::with_seed(1);
        for len in 0..20 {
            let mut ours = Vec::from_iter((0..len).map(|index| (random.u8(..4), index)));
            let mut theirs = ours.clone();
            sort_few(&mut ours, |one, other| one.0 < other.0);
            theirs.sort_by_key(|it| it.0);
            assert_eq!(ours, theirs);
        }
    }
}
