use std::{env, fs};

/// The page is its own introduction, then the table.
#[test]
fn the_operator_table_is_current() {
    let path = "../../docs/operators.md";
    let page = fs::read_to_string(path).unwrap();
    let introduction = page.split("| family |").next().unwrap();
    let current = introduction.to_owned() + &cloister_graph::operator_table();
    if env::var_os("CLOISTER_UPDATE_DOCS").is_some() {
        return fs::write(path, current).unwrap();
    }
    assert!(page == current, "run this test with CLOISTER_UPDATE_DOCS=1");
}
