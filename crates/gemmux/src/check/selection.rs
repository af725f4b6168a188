//! Which cases run on which kernels.

use std::collections::{HashMap, HashSet};

use super::cases::grouped::Entry;
use super::grouped::GroupedTrial;
use super::report::Failure;
use super::{cases, exceptions, invariant, structured};
use crate::backend::Backend;
use crate::backend::fixture::{Case, OperandSpec, Random};
use crate::error::{Result, bail};
use crate::format::{DType, Quantisation};
use crate::host::asks_for_invariance;
use crate::problem::{Problem, Role};
use crate::rewrite;

/// A quick run keeps one case in this many.
const QUICK_SHARE: usize = 12;

/// A quick run adds cases until each kernel has this many in each of its types.
const QUICK_CASES_PER_KERNEL: usize = 4;

/// The caller's choice of cases and kernels.
#[derive(Clone, Debug, Default)]
pub(super) struct Filter {
    pub quick: bool,
    pub large: bool,
    /// An empty list keeps every type.
    pub dtypes: Vec<DType>,
    pub kernel: String,
    pub case: Option<String>,
    pub random_cases: usize,
    pub max_terms: Option<usize>,
    /// Whether to keep a product of these weights and activations of this type.
    pub keeps_weights: Option<fn(Quantisation, DType) -> bool>,
    pub shares_device: bool,
}

impl Filter {
    fn keeps(&self, case: &Case) -> bool {
        let is_wanted = match &self.case {
            Some(name) => name == case.group || *name == case.name(),
            None => self.large || ![cases::LARGE, cases::HUGE].contains(&case.group),
        };
        let is_input = |dtype| [case.a.dtype, case.b.dtype].contains(dtype);
        let terms = case.c.layout.len().saturating_mul(case.a.cols().max(1));
        let weights = self.keeps_weights.zip(case.b.quantisation);
        is_wanted
            && weights.is_none_or(|(keeps, weights)| keeps(weights, case.a.dtype))
            && (self.dtypes.is_empty() || self.dtypes.iter().any(is_input))
            && self.max_terms.is_none_or(|max| terms <= max)
    }

    fn keeps_grouped(&self, Entry { grouped, .. }: &Entry) -> bool {
        self.keeps(&grouped.case) && !(grouped.is_faulty && self.shares_device)
    }

    fn keeps_structured(&self, case: &structured::Case) -> bool {
        let is_wanted = match &self.case {
            Some(name) => name == case.group || *name == case.name(),
            None if case.is_large() => self.large,
            // The cases' sizes repeat with a period of 12, so this takes some of each.
            None => !self.quick || case.number.is_multiple_of(QUICK_SHARE + 1),
        };
        is_wanted
            && (self.dtypes.is_empty() || self.dtypes.iter().any(|it| case.inputs().contains(it)))
            && self.max_terms.is_none_or(|max| case.terms() <= max)
    }

    fn keeps_invariant(&self, case: &invariant::Case) -> bool {
        let is_wanted = match &self.case {
            Some(name) => name == case.group || *name == case.name(),
            None if case.group == invariant::LARGE_INVARIANT => self.large,
            None => !self.quick || case.number.is_multiple_of(QUICK_SHARE + 1),
        };
        let ([a, b, _], spec) = (case.types(), |it| OperandSpec::quantised(it, &[1, 256]));
        let weights = self.keeps_weights.zip(case.weights().and_then(|it| spec(it).quantisation));
        is_wanted
            && weights.is_none_or(|(keeps, weights)| keeps(weights, a))
            && (self.dtypes.is_empty() || self.dtypes.contains(&a) || self.dtypes.contains(&b))
            && self.max_terms.is_none_or(|max| case.fits(max))
    }
}

/// A case with the kernels to run it on, of which there is at least one.
pub(super) struct Trial {
    pub case: Case,
    pub problem: Problem,
    pub kernels: Vec<String>,
    /// The kernel that the device chooses by itself.
    pub default_kernel: String,
}

pub(super) struct Selection {
    pub trials: Vec<Trial>,
    /// The trials from here on need gigabytes each.
    pub first_huge: usize,
    /// The complex, integer and triangular cases, each with its kernels and the device's own choice.
    pub structured: Vec<(structured::Case, Vec<String>, String)>,
    /// The grouped and gated cases. Those with bad indices come last.
    pub grouped: Vec<GroupedTrial>,
    pub invariant: Vec<invariant::Case>,
    pub max_terms: Option<usize>,
    /// The kernels to report on.
    pub kernels: Vec<String>,
    /// What is wrong with the device's lists of kernels.
    pub failures: Vec<Failure>,
}

impl Selection {
    pub fn new(backend: &dyn Backend, filter: &Filter) -> Result<Self> {
        let (info, listed) = (backend.info(), backend.kernels());
        let is_wanted = |name: &String| name.contains(&filter.kernel);
        let mut kernels: Vec<_> = listed.iter().filter(|name| is_wanted(name)).cloned().collect();
        let (grouped, of_groups) = select_grouped(backend, filter)?;
        if kernels.is_empty() && !of_groups.iter().any(is_wanted) {
            let names = [&listed[..], &of_groups].concat().join(", ");
            let (device, part) = (&info.name, &filter.kernel);
            bail!(
                InvalidArgument,
                "no kernel of {device} has {part:?} in its name: it has {names}"
            );
        }

        let (mut trials, mut failures, mut reached) = (Vec::new(), Vec::new(), HashSet::new());
        let cases = cases::all(&info.dtypes, filter.random_cases).into_iter();
        for case in
            cases.filter_map(|case| exceptions::adapted(case, backend.accuracy_exceptions()))
        {
            let problem = case.problem(backend.memory().is_some())?;
            let types = [case.a.dtype, case.b.dtype, problem.input.dtype()];
            if !types.iter().all(|dtype| info.dtypes.contains(dtype)) {
                continue;
            }
            let candidates = rewrite::candidates(backend, &problem);
            let mut names: Vec<_> = candidates.into_iter().map(|it| it.name).collect();
            let Some(default_kernel) = names.first().cloned() else {
                if filter.keeps(&case) && failures.is_empty() {
                    let details = format!("{case}\nthe device has no kernel for it");
                    failures.push(failure("none", Some(case.name()), &details));
                }
                continue;
            };
            if case.group == cases::PANELS {
                // Each kind of panel gets the device's own choice, so there is only one run.
                names.truncate(1);
            }
            let is_decoded =
                |role| problem.quantisation(role).is_some() && !backend.reads(&problem, role);
            if is_decoded(Role::A) || is_decoded(Role::B) {
                // The kernels see plain operands, for which they have cases of their own.
                names.truncate(1);
            }
            names.retain(is_wanted);
            reached.extend(names.iter().cloned());
            if filter.keeps(&case) && !names.is_empty() {
                trials.push(Trial { case, problem, kernels: names, default_kernel });
            }
        }
        if filter.quick && filter.case.is_none() {
            thin_out(&mut trials);
        }

        let mut structured = Vec::new();
        for case in structured::all() {
            let mut names = case.kernels(backend)?;
            let own_choice = names.first().cloned().unwrap_or_default();
            names.retain(is_wanted);
            reached.extend(names.iter().cloned());
            if filter.keeps_structured(&case) && !names.is_empty() {
                structured.push((case, names, own_choice));
            }
        }

        let mut invariant = invariant::all();
        invariant.retain(|case| {
            let has_types = case.types().iter().all(|dtype| info.dtypes.contains(dtype));
            has_types && !backend.accuracy_exceptions().sums_in_f16 && filter.keeps_invariant(case)
        });

        reached.extend(of_groups.into_iter().filter(|name| kernels.contains(name)));
        // If every product is invariant, kernels with other orders never run.
        let is_unreached = |name: &&String| !reached.contains(*name) && !asks_for_invariance();
        let unreached = kernels.iter().filter(is_unreached);
        failures.extend(unreached.map(|name| failure(name, None, "no case of the suite runs it")));
        for name in reached.into_iter().filter(|name| !listed.contains(name)) {
            failures.push(failure(&name, None, "it is a candidate, but not in the device's list"));
            kernels.push(name);
        }
        for name in grouped.iter().flat_map(|trial| &trial.kernels) {
            if !kernels.contains(name) {
                kernels.push(name.clone());
            }
        }
        if trials.len() + structured.len() + grouped.len() + invariant.len() + failures.len() == 0 {
            bail!(InvalidArgument, "these filters leave no case to check on {}", info.name);
        }
        // Running one type at a time keeps few compiled kernels in use at once.
        trials.sort_by_key(|trial| (trial.case.group == cases::HUGE, trial.problem.input as u8));
        let first_huge = trials.partition_point(|trial| trial.case.group != cases::HUGE);
        let max_terms = filter.max_terms;
        Ok(Self {
            trials,
            first_huge,
            structured,
            grouped,
            invariant,
            max_terms,
            kernels,
            failures,
        })
    }
}

/// A grouped case runs on one in this many of its other kernels.
const GROUPED_SHARE: usize = 4;

/// The grouped and gated trials, and the names of all the kernels that any such case reaches.
fn select_grouped(
    backend: &dyn Backend,
    filter: &Filter,
) -> Result<(Vec<GroupedTrial>, Vec<String>)> {
    let (mut trials, mut names, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
    let (mut faulty, mut random) = (Vec::new(), Random::new(0, 0));
    for entry in cases::grouped::all() {
        let mut kernels = entry.kernels(backend)?;
        names.extend(Vec::from_iter(kernels.iter().filter(|it| !names.contains(*it)).cloned()));
        kernels.retain(|name| name.contains(&filter.kernel));
        let is_drawn = random.one_in(QUICK_SHARE) || !filter.quick || filter.case.is_some();
        if !filter.keeps_grouped(&entry) || kernels.is_empty() {
            continue;
        }
        // Nearly every run compiles a kernel, so a case takes only its best and a share of the rest. It
        // also takes each kernel that is new to its type, with or without a gate.
        let (case, is_asked_for) = (
            &entry.grouped.case,
            !filter.kernel.is_empty() || filter.case.as_ref().is_some_and(|it| it.contains('/')),
        );
        let mut ranks = 0..;
        kernels.retain(|name| {
            let has_turn = ranks.next() == Some(0) || random.one_in(GROUPED_SHARE) || is_asked_for;
            seen.insert((name.clone(), case.a.dtype, case.group)) || (is_drawn && has_turn)
        });
        if !kernels.is_empty() {
            let list = if entry.grouped.is_faulty { &mut faulty } else { &mut trials };
            list.push(GroupedTrial { entry, kernels });
        }
    }
    trials.append(&mut faulty);
    Ok((trials, names))
}

fn failure(kernel: &str, case: Option<String>, details: &str) -> Failure {
    Failure { kernel: kernel.into(), case, details: details.into() }
}

/// Keeps a random share of the trials for a quick run, and enough others to reach every kernel.
fn thin_out(trials: &mut Vec<Trial>) {
    let mut random = Random::new(0, 0);
    let is_asked_for =
        |case: &Case| [cases::LARGE, cases::HUGE, cases::EXTRA].contains(&case.group);
    let (mut kept, mut others): (Vec<_>, Vec<_>) =
        trials.drain(..).partition(|trial| random.one_in(QUICK_SHARE) || is_asked_for(&trial.case));
    let mut counts = HashMap::new();
    let mut count = |trial: &Trial| {
        let mut was_needed = false;
        for name in &trial.kernels {
            let count = counts.entry((name.clone(), trial.case.a.dtype)).or_insert(0);
            was_needed |= *count < QUICK_CASES_PER_KERNEL;
            *count += 1;
        }
        was_needed
    };
    for trial in &kept {
        count(trial);
    }
    others.retain(count);
    kept.append(&mut others);
    *trials = kept;
}
